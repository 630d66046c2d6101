"""From a config to settings, from settings to objects, and a run of them. No ConfigDict gets below this."""

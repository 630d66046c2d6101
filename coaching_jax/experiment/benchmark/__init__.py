"""`coaching benchmark`: what a config costs on this machine, before a long job."""

"""The laptop tools: `fit`, `label`, `suggest` and `distill`. The trainer never imports them."""

"""How each family of torch calls gives its per-record gradients."""

"""The audited core: sampling, clipping, noise, and the step with its charge."""

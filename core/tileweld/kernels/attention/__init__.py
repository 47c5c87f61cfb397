"""Attention, by a softmax that is brought up to date after each tile of keys."""

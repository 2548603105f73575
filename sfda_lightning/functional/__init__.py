"""Losses, labelling and scores, as pure functions on tensors."""

"""Markov logic over sensor logits. Nothing here sees a network."""

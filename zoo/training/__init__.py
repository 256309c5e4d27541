"""Trains one model: partition loading, the training loop, early stopping and checkpoints."""

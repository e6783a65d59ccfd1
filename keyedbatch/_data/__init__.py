"""From samples to batches and back."""

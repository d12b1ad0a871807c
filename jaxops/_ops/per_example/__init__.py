"""The sum of each example's clipped gradient, without forming those gradients."""

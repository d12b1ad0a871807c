"""The selective scan of state-space models."""

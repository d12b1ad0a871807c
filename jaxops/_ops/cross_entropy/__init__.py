"""An output layer and its loss, without the logits in memory. It has no kernel.

A *sweep* loops over chunks of the real tokens. Where the loss is a scalar, its gradients differ
from one `grad` to the next only by a factor. So the forward pass takes them while it has each
chunk's logits, and saves them. XLA drops the matmuls of those that nothing reads. For a loss per
token, or a statistic that trains, the backward pass sweeps again.

Each chunk has an axis for the shards of the tokens, so each device adds up its own gradient of `w`,
and those are combined after the loop. The examples of a `vmap` that shares `w` fill the chunks
together.
"""

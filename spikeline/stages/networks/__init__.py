"""The networks of the stages `initial`, `flow`, `transfer` and `saliency`.

Each is a plain, trainable `nn.Module`. `runtime.conv_fusion` prepares a network for inference, and `kernels` holds
faster equivalents of single operations. `settings` and `weights` can be imported without torch, so that the driver
can validate a graph quickly.

The attribute names of submodules are the keys of the weights files. Renaming one breaks existing weights.
"""

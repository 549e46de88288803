"""The routines that turn the matmul's microkernel into a convolution.

A *row* of the matmul is a pixel of dst, and K runs over the window's taps and then a group's input
channels. Images are indexed channels last here, as [N, *spatial, C].
"""

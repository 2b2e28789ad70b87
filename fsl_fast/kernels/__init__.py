"""Triton kernels, each with the function that launches it on the current device and stream.

Offsets that grow with a tensor are int64. Float32 products use tensor cores, which round their inputs to 11 bits, so
each factor is split into a high and a low part, and the product of the two low parts is left out.
"""

"""The blocks of a decoder, written once for every family and every kernel back end.

Each is made from one rank's part of its description, holds that rank's weights in the back end's form, and is called
with the stream to give what the block adds to it, summed over the ranks.
"""

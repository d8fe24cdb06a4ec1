"""Counting parameters and buffers, however they are tied, packed or sharded."""

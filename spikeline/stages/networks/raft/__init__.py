"""The optical flow network, based on RAFT (Teed and Deng 2020)."""

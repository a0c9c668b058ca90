"""The reconstruction networks of SSMT (Dong et al.)."""

# SSMT's table 3, case E: the complete method.
extends: ssmt-published

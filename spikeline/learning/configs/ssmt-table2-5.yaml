# SSMT's table 2, case 5: the complete method.
extends: ssmt-published

# SSMT's table 2, case 2: three subclips, not aligned.
extends: ssmt-table2-4
networks:
  initial: {settings: {alignment: none}}

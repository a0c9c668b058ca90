# SSMT's table 2, case 1: the clip is not split.
extends: ssmt-table2-4
networks:
  initial: {settings: {split: false, alignment: none}}

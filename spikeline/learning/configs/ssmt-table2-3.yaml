# SSMT's table 2, case 3: deformable alignment without interval guidance.
extends: ssmt-table2-4
networks:
  initial: {settings: {alignment: dcn}}

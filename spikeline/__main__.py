from spikeline.cli.main import main

main()

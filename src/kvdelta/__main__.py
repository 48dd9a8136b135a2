from kvdelta.cli import main

main()

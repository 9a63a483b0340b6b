from binexp.cli.main import main

main()

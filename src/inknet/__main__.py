from inknet.cli.main import main

main()

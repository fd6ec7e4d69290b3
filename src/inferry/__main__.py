from inferry.cli.main import main

main()

from podfit._src.cli.main import main

main()

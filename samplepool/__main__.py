from samplepool.cli import main

main()

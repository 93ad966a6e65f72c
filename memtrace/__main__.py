from memtrace.cli.main import main

main()

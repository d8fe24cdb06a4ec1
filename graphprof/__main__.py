from graphprof.cli import main

main()

from prism_bench.cli import main

main()

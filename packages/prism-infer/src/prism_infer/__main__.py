from prism_infer.cli import main

main()

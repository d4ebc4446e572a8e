from prism_train.cli import main

main()

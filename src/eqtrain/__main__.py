from eqtrain.cli import main

main()

from jaxops._demo.cli import main

if __name__ == "__main__":
    main()

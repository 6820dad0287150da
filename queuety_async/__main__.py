from .cli import main

# A process pool imports this module again in each of its processes.
if __name__ == "__main__":
    main()

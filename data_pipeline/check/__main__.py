from data_pipeline.check import main

if __name__ == "__main__":
    main()

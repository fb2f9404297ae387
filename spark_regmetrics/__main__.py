from spark_regmetrics.job import main

if __name__ == "__main__":
    main()

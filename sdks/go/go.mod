module example.com/fumehood

go 1.19

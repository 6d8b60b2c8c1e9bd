package hints

// The memory that requests under way may take. Each kind of request has a budget of its
// own, so that none can starve another, and heartbeats never wait behind lists of models.

import (
	"fmt"
	"time"

	"stoke.dev/stoke/internal/util/limit"
)

const (
	maxReportBytes = 8 << 20
	maxReportItems = 1 << 16 // Models, checkpoints, sets, GPUs and process IDs together.

	// itemBytes is the most that one item of a report's lists decodes to: the largest
	// struct, in a slice that is being copied to a larger one.
	itemBytes = 400

	// A report of at most smallReport bytes is taken to be a heartbeat.
	smallReport = 16 << 10

	// patience is how long a request waits for its budget. A node waits 6 s for an answer.
	patience = 2 * time.Second
)

type budgets struct {
	small, large reportBudgets
	answers      *limit.Budget // For the orders in the answers to reports.
	queries      *limit.Budget
	peers        *limit.Budget
	scrapes      *limit.Budget
}

// reportBudgets are taken in this order. Only the first is held while a sender is waited for.
type reportBudgets struct{ text, decoded *limit.Budget }

func newBudgets() budgets {
	bytes := func(mebibytes int64, what string) *limit.Budget {
		return limit.NewBudget(fmt.Sprintf("%d MiB of %s", mebibytes, what), mebibytes<<20, patience)
	}
	turns := func(count int64, what string) *limit.Budget {
		return limit.NewBudget(fmt.Sprintf("%d %s at once", count, what), count, patience)
	}
	return budgets{
		small:   reportBudgets{bytes(2, "heartbeats arriving"), bytes(4, "heartbeats being decoded")},
		large:   reportBudgets{bytes(16, "reports arriving"), bytes(16, "reports being decoded")},
		answers: bytes(8, "orders being sent"),
		queries: turns(4, "queries"),
		peers:   turns(8, "requests for peers"),
		scrapes: turns(2, "scrapes"),
	}
}

package fumehood

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net/url"
	"time"
)

// Bytes of each output that a result holds.
const maxKept = 16 << 20

// Output takes a command's output as it comes, byte for byte. Either may be nil.
type Output struct {
	Stdout, Stderr io.Writer
}

// Process is a command in a sandbox.
type Process struct {
	ID      string
	sandbox *Sandbox
	// It is closed when the server has told the ID, without which nothing could kill the command.
	named chan struct{}
}

type execRequest struct {
	Command    string `json:"command"`
	Background bool   `json:"background"`
	ExecOptions
}

// Exec runs a shell line to its end. If ctx ends first, the command is killed.
func (s *Sandbox) Exec(ctx context.Context, command string, options ExecOptions) (CommandResult, error) {
	return s.Stream(ctx, command, options, Output{})
}

// Stream is Exec, and passes the output on meanwhile.
func (s *Sandbox) Stream(ctx context.Context, command string, options ExecOptions, output Output) (CommandResult, error) {
	if err := ctx.Err(); err != nil {
		return CommandResult{}, err
	}
	process := &Process{sandbox: s, named: make(chan struct{})}
	late, cancel := deferEnd(ctx, process.named)
	defer cancel()
	result, err := process.gather(late, execRequest{command, false, options}, output)
	if errors.Is(err, context.Canceled) && ctx.Err() != nil {
		err = ctx.Err()
	}
	if err != nil && process.ID != "" {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		_ = process.Signal(ctx, "KILL")
	}
	return result, err
}

// deferEnd returns a context that ends after ctx does: once ready is closed, or two seconds later.
func deferEnd(ctx context.Context, ready <-chan struct{}) (context.Context, context.CancelFunc) {
	late, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		select {
		case <-ctx.Done():
		case <-late.Done():
			return
		}
		select {
		case <-ready:
		case <-time.After(2 * time.Second):
		}
	}()
	return late, cancel
}

// Start starts a shell line, and does not wait.
func (s *Sandbox) Start(ctx context.Context, command string, options ExecOptions) (*Process, error) {
	started, err := post[CommandResult](ctx, s, "exec", execRequest{command, true, options})
	if err != nil {
		return nil, err
	}
	return s.Process(started.ProcessID), nil
}

// Process returns a command that was started earlier, by any client.
func (s *Sandbox) Process(id string) *Process {
	return &Process{ID: id, sandbox: s}
}

// Wait follows the output from its start, until the command ends.
func (p *Process) Wait(ctx context.Context, output Output) (CommandResult, error) {
	return p.gather(ctx, nil, output)
}

// Write gives the command input.
func (p *Process) Write(ctx context.Context, text string) error {
	return p.act(ctx, "write", "input", text)
}

// CloseInput ends its input.
func (p *Process) CloseInput(ctx context.Context) error {
	return p.act(ctx, "write", "input", nil)
}

// Signal sends a signal, such as "TERM", to the command and all that it started.
func (p *Process) Signal(ctx context.Context, signal string) error {
	return p.act(ctx, "signal", "signal", signal)
}

func (p *Process) act(ctx context.Context, action, name string, value any) error {
	body := map[string]any{"action": action, "process_id": p.ID, "wait_seconds": 0, name: value}
	_, err := post[struct{}](ctx, p.sandbox, "process", body)
	return err
}

type gathering struct {
	writers  map[string]io.Writer
	kept     map[string][]byte
	isCut    bool
	lastID   string
	failures int
}

// gather takes a stream that breaks off up where it was.
func (p *Process) gather(ctx context.Context, start any, output Output) (CommandResult, error) {
	g := gathering{writers: map[string]io.Writer{"stdout": output.Stdout, "stderr": output.Stderr}, kept: map[string][]byte{}}
	for ; ; g.failures++ {
		r := request{method: "POST", path: p.sandbox.path("/exec/stream"), body: start}
		if p.ID != "" {
			path := p.sandbox.path("/processes/" + url.PathEscape(p.ID) + "/output")
			r = request{method: "GET", path: path, header: map[string]string{"Last-Event-ID": g.lastID}}
		}
		result, err := p.follow(ctx, r, &g)
		if !errors.Is(err, ErrDisconnected) || p.ID == "" || g.failures == tries {
			result.Stdout, result.Stderr, result.Truncated = string(g.kept["stdout"]), string(g.kept["stderr"]), g.isCut
			return result, err
		} else if err := sleep(ctx, 50*time.Millisecond<<g.failures); err != nil {
			return result, err
		}
	}
}

func (p *Process) follow(ctx context.Context, r request, g *gathering) (result CommandResult, err error) {
	stream, err := p.sandbox.client.events(ctx, r)
	if err != nil {
		return result, err
	}
	defer stream.Close()
	for err == nil {
		var next event
		if next, err = stream.next(); err != nil {
			break
		}
		g.failures = 0
		switch next.name {
		case "started":
			if err = json.Unmarshal(next.data, &result); err == nil && p.ID == "" {
				p.ID = result.ProcessID
				close(p.named)
			}
		case "stdout", "stderr":
			err = g.add(next)
		case "exit":
			err = json.Unmarshal(next.data, &result)
			return result, err
		}
	}
	return result, err
}

func (g *gathering) add(output event) error {
	var chunk OutputChunk
	err := json.Unmarshal(output.data, &chunk)
	bytes := []byte(chunk.Text)
	if chunk.Base64 != "" {
		bytes, err = base64.StdEncoding.DecodeString(chunk.Base64)
	}
	if writer := g.writers[output.name]; writer != nil && err == nil {
		_, err = writer.Write(bytes)
	}
	if room := maxKept - len(g.kept[output.name]); len(bytes) > room {
		bytes, g.isCut = bytes[:room], true
	}
	g.kept[output.name] = append(g.kept[output.name], bytes...)
	g.lastID, g.isCut = output.id, g.isCut || chunk.Skipped > 0
	return err
}

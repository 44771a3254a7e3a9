package fumehood

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

const tries = 8

// ErrDisconnected is in any error that comes from a failed connection.
var ErrDisconnected = errors.New("the connection to the server failed")

// Error is a call that the server refused or could not finish. A command's exit code is a result, and not this.
type Error struct {
	Code    Code
	Message string
}

func (e *Error) Error() string {
	return string(e.Code) + ": " + e.Message
}

type request struct {
	method, path string
	header       map[string]string
	body         any
	// It is called again for each try.
	content func() (io.ReadCloser, error)
}

// open sends the request again for as long as the server says that it has not looked at it.
func (c *Client) open(ctx context.Context, r request) (io.ReadCloser, error) {
	for try := 1; ; try++ {
		outgoing, err := c.prepare(ctx, r)
		if err != nil {
			return nil, err
		}
		response, err := c.http.Do(outgoing)
		if err != nil {
			return nil, disconnected(ctx, err)
		} else if response.StatusCode < 300 {
			return response.Body, nil
		}
		refusal := &Error{CodeUnavailable, "the server answered " + response.Status}
		// A proxy's own page is no JSON.
		_ = json.NewDecoder(response.Body).Decode(refusal)
		response.Body.Close()
		if try == tries || response.Header.Get("Retry-After") == "" || sleep(ctx, time.Second) != nil {
			return nil, refusal
		}
	}
}

func (c *Client) prepare(ctx context.Context, r request) (outgoing *http.Request, err error) {
	var content io.Reader
	if r.content != nil {
		content, err = r.content()
	} else if r.body != nil {
		var encoded []byte
		encoded, err = json.Marshal(r.body)
		content = bytes.NewReader(encoded)
	}
	if err == nil {
		outgoing, err = http.NewRequestWithContext(ctx, r.method, c.url+r.path, content)
	}
	if err != nil {
		return nil, err
	}
	outgoing.Header.Set("Authorization", "Bearer "+c.token)
	for name, value := range r.header {
		outgoing.Header.Set(name, value)
	}
	return outgoing, nil
}

func call[T any](ctx context.Context, c *Client, r request) (result T, err error) {
	body, err := c.open(ctx, r)
	if err != nil {
		return result, err
	}
	defer body.Close()
	whole, err := io.ReadAll(body)
	if err != nil {
		return result, disconnected(ctx, err)
	}
	err = json.Unmarshal(whole, &result)
	return result, err
}

type event struct {
	name, id string
	data     []byte
}

// events reads server-sent events.
type events struct {
	io.Closer
	ctx   context.Context
	lines *bufio.Reader
}

func (c *Client) events(ctx context.Context, r request) (*events, error) {
	body, err := c.open(ctx, r)
	if err != nil {
		return nil, err
	}
	return &events{body, ctx, bufio.NewReader(body)}, nil
}

func (s *events) next() (next event, err error) {
	for {
		line, err := s.lines.ReadString('\n')
		if err != nil {
			return next, disconnected(s.ctx, err)
		}
		switch field, value, _ := strings.Cut(line[:len(line)-1], ": "); {
		case field == "event":
			next.name = value
		case field == "id":
			next.id = value
		case field == "data":
			next.data = []byte(value)
		case line == "\n" && next.name == "error":
			failure := &Error{Code: CodeInternal}
			_ = json.Unmarshal(next.data, failure)
			return next, failure
		case line == "\n" && next.name != "":
			return next, nil
		}
	}
}

func disconnected(ctx context.Context, cause error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return fmt.Errorf("%w: %v", ErrDisconnected, cause)
}

func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(duration):
		return nil
	}
}

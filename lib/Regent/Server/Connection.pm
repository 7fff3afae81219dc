package Regent::Server::Connection;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# One connection to a database server. Statements are sent one after another and never block the process.
# It never reconnects: a named lock lives exactly as long as the connection that took it.

use Fcntl qw(F_SETFD FD_CLOEXEC);
use List::Util 'max';
use Socket                qw(IPPROTO_TCP SOL_SOCKET SO_KEEPALIVE TCP_KEEPIDLE TCP_KEEPINTVL TCP_USER_TIMEOUT);
use Regent::Server::Login qw(is_client_error log_in log_in_by_any_means log_in_unless_key_is_needed uninterrupted);
use Regent::Util::Async   qw(loop now readable);
use Regent::Util::Error   qw(error_code error_kind error_text fail);
use Regent::Util::Json    qw(from_json to_json);
use Scalar::Util 'weaken';

use constant { DEAD_PEER_SECONDS => 10, CONNECTION_KILLED => 1927, SHUTTING_DOWN => 1053 };

# An answer that takes longer than LONGEST_SLOW was held up by an outage, which says nothing of the next one.
use constant { SHORTEST_SLOW => 0.3, LONGEST_SLOW => 3, SLOW_FOR_SECONDS => 30 };

# The driver's login blocks, so a child process tries it first, unless the server has just been seen to answer.
async sub establish ($class, $account, %options) {
    my $dbh = $options{answering} && log_in_unless_key_is_needed($account);
    await _try_in_child($account) if !$dbh;
    $dbh ||= log_in($account);
    open my $socket, '+<&=', $dbh->mysql_fd    ## no critic (BriefOpen)
        or fail(unreachable => "cannot watch the connection: $!");
    _prepare_socket($socket);
    return bless { dbh => $dbh, socket => $socket, id => $dbh->{mysql_thread_id}, used_at => now, queue => [] }, $class;
}

sub id         ($self) { return $self->{id} }
sub is_open    ($self) { return !$self->{closed} }
sub is_waiting ($self) { return $self->{waiting} }
sub idle_for   ($self) { return $self->{waiting} ? 0                      : now - $self->{used_at} }
sub busy_for   ($self) { return $self->{waiting} ? now - $self->{used_at} : 0 }

# The time that its slowest recent answer took, if that was long.
sub slowness ($self) { return $self->{slow} && now < $self->{slow}{until} ? $self->{slow}{seconds} : 0 }

# Resolves to the rows, as hashes. Values are quoted by the driver.
sub query ($self, @statement) { return $self->_enqueue({ statement => \@statement }) }

# The same, but it fails with $complaint after $seconds. The statement is not withdrawn, then or if it is cancelled.
sub query_within ($self, $seconds, $complaint, @statement) {
    my $request =
        { statement => \@statement, seconds => $seconds, deadline => now + $seconds, complaint => $complaint };
    $self->_set_alarm($request->{deadline});
    return $self->_enqueue($request);
}

# Runs a statement without rows again and again, for as long as $go_on says so after each answer. The connection
# must have no other use. An idle monitor does this five times a second, so a turn makes no future and no handle.
async sub repeat ($self, $sql, $go_on) {
    my $dbh  = $self->{dbh} // fail(unreachable => 'the connection is closed');
    my $send = sub () { $self->{waiting} = !$self->{closed} && $dbh->do($sql, { async => 1 }) && !$dbh->err };
    my $turn = sub () {
        $self->{waiting} = 0;
        return defined $dbh->mysql_async_result && $go_on->() && $send->();
    };
    await readable($self->{socket}, $turn) if $send->();
    return $dbh->err || $self->{closed} ? $self->_fail($dbh->err, $dbh->errstr) : ();
}

# The driver would wait for a pending result; shutting the socket down makes that result an error. The driver
# and $self->{socket} share one descriptor, so they let go of it together.
sub hang_up ($self) {
    $self->{closed} = 1;
    return shutdown $self->{socket}, 2 if $self->{waiting};
    (delete $self->{dbh} // return)->disconnect;
    return close delete $self->{socket};
}

sub DESTROY ($self) { return ${^GLOBAL_PHASE} eq 'DESTRUCT' || $self->hang_up }

# An idle monitor does little but this, so a statement costs one future, and no timer of its own.
sub _enqueue ($self, $request) {
    push $self->{queue}->@*, $request;
    my $result = $request->{result} = loop->new_future;
    $self->_send_next;
    return $result;
}

sub _send_next ($self) {
    while (!$self->{waiting} && $self->{queue}->@*) {
        eval { $self->_send($self->{queue}[0]); 1 } or $self->_settle(fail => $@);
    }
    return;
}

sub _send ($self, $request) {
    my ($sql, @values) = $request->{statement}->@*;
    my $dbh    = $self->{dbh} // fail(unreachable => 'the connection is closed');
    my $handle = $request->{handle} = $dbh->prepare($sql, { async => 1 });
    $self->{used_at} = now;

    # When the server has hung up, the driver closes the socket and sets an error, but still returns true.
    my $is_sent = $handle && uninterrupted(sub { $handle->execute(@values) }) && !$handle->err;
    undef $handle;
    return $self->_fail_request($request) if !$is_sent;
    $self->{waiting} = 1;
    return loop->watch_io(handle => $self->{socket}, on_read_ready => sub (@) { $self->_on_answer($request) });
}

sub _on_answer ($self, $request) {
    loop->unwatch_io(handle => $self->{socket}, on_read_ready => 1);
    $self->_note_answer_time(now - $self->{used_at}) if $request->{statement}[0] =~ /\A(?:SELECT|SHOW)/;
    @$self{qw(waiting used_at)} = (0, now);
    my $rows = eval { $self->_rows_of($request->{handle}) // $self->_fail_request($request) };
    $self->_settle($rows ? (done => $rows) : (fail => $@));
    return $self->_send_next;
}

sub _rows_of ($self, $handle) {
    return if !defined uninterrupted(sub { $handle->mysql_async_result });
    my $names = $handle->{NUM_OF_FIELDS} && $handle->{NAME};
    my @rows;
    while (my $values = $names && $handle->fetchrow_arrayref) {
        my %row;
        @row{@$names} = @$values;
        push @rows, \%row;
    }
    return $handle->err || $self->{closed} ? undef : \@rows;
}

sub _fail_request ($self, $request) {
    my @error = ($self->{dbh}->err, $self->{dbh}->errstr);
    delete $request->{handle};
    return $self->_fail(@error);
}

sub _settle ($self, $how, $outcome) {
    my $request = shift $self->{queue}->@*;
    delete $request->{handle};
    return $request->{result}->is_ready || $request->{result}->$how($outcome);
}

sub _set_alarm ($self, $deadline) {
    return                                    if $self->{alarm} && $self->{alarm}{at} <= $deadline;
    loop->unwatch_time($self->{alarm}{timer}) if $self->{alarm};
    weaken $self;
    my $timer = loop->watch_time(after => max(0, $deadline - now), code => sub (@) { $self && $self->_expire });
    return $self->{alarm} = { at => $deadline, timer => $timer };
}

sub _expire ($self) {
    delete $self->{alarm};
    my @timed = grep { $_->{deadline} } $self->{queue}->@*;
    for my $request (@timed) {
        next if $request->{result}->is_ready;
        if ($request->{deadline} > now) { $self->_set_alarm($request->{deadline}) }
        else {
            $request->{result}
                ->fail(Regent::Util::Error->new(timeout => "$request->{complaint} within $request->{seconds} s"));
        }
    }
    return;
}

sub _note_answer_time ($self, $seconds) {
    return if $seconds < SHORTEST_SLOW || $seconds > LONGEST_SLOW || $seconds < $self->slowness / 2;
    return $self->{slow} = { seconds => $seconds, until => now + SLOW_FOR_SECONDS };
}

sub _fail ($self, $code, $text) {
    ($code, $text) = (2013, 'Lost connection') if !$code;
    my $is_lost = is_client_error($code) || $code == CONNECTION_KILLED || $code == SHUTTING_DOWN;
    $self->hang_up if $is_lost || $self->{closed};
    return fail($is_lost ? 'unreachable' : 'sql', "$text ($code)", code => $code);
}

async sub _try_in_child ($account) {
    my $attempt = sub () {
        my $outcome = eval { log_in_by_any_means($account)->disconnect; [] };
        $outcome //= [error_kind($@), error_text($@), code => error_code($@)];
        syswrite STDOUT, to_json($outcome);
        return 0;
    };
    my $output = await loop->run_process(code => $attempt, capture => ['stdout']);
    my @error  = from_json($output || '["unreachable","the login was interrupted"]')->@*;
    fail(@error) if @error;
    return;
}

# A hook or an ssh that inherited the socket would keep the locks of a dead manager. And a host that vanished
# would leave a statement pending for ever, since statements have no time limit of their own.
sub _prepare_socket ($socket) {
    fcntl $socket, F_SETFD, FD_CLOEXEC;
    setsockopt $socket, SOL_SOCKET,  SO_KEEPALIVE,     1;
    setsockopt $socket, IPPROTO_TCP, TCP_KEEPIDLE,     3;
    setsockopt $socket, IPPROTO_TCP, TCP_KEEPINTVL,    1;
    setsockopt $socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 1000 * DEAD_PEER_SECONDS;
    return;
}

1;

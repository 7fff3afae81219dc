package Regent::Server::Session;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Regent's connections to one server, and the locks that it holds there.
#
# Every change goes over the control connection, which holds the lock, so a manager that has lost the lock can
# change nothing. The side connection ends statements that block the control connection.

use List::Util 'max';
use Regent::Server::Connection;
use Regent::Server::Dialect;
use Regent::Util::Async qw(background failure_of now within);
use Regent::Util::Error qw(error_code error_kind fail);
use POSIX 'ceil';

use Class::Tiny qw(config token failure);

sub was_reached ($self) { return !!$self->{dialect} }

sub dialect ($self) { return $self->{dialect} // fail(unreachable => $self->id . ' is not connected') }

use constant {
    LOCK              => 'regent',
    MHA_MONITOR_LOCK  => 'MHA_Master_High_Availability_Monitor',
    MHA_FAILOVER_LOCK => 'MHA_Master_High_Availability_Failover',
    UNFINISHED_LOCK   => 'regent_unfinished',
    STATEMENT_SECONDS => 10,
    NO_SUCH_THREAD    => 1094,
};

use constant CONNECTIONS => qw(control side reader pulse writer blocker rewinder);

sub id           ($self) { return $self->config->{id} }
sub address      ($self) { return { host => $self->config->{ip}, port => $self->config->{port} } }
sub is_connected ($self) { return $self->{control}    && $self->{control}->is_open }
sub is_locked    ($self) { return $self->is_connected && $self->{locked} }
sub is_busy      ($self) { return $self->is_connected && $self->{control}->busy_for }

# Differs each time that the lock is taken.
sub lock_session ($self) { return $self->is_locked ? $self->{locked} : 0 }

# For how long the control connection has been waiting for an answer.
sub silent_for ($self) { return $self->is_connected ? $self->{control}->busy_for : 0 }

# The same, or a read that may stall.
sub busy_for ($self) {
    return max 0, map { $_->busy_for } grep { $_ && $_->is_open } @$self{qw(control reader)};
}

sub slowness ($self) { return $self->is_connected ? $self->{control}->slowness : 0 }

# True after a login that ran into its time limit: the next one is not worth waiting for.
sub is_silent ($self) { return $self->{silent} }

sub log_in ($self, %options) {
    return Future->done if $self->is_connected;
    $self->{login} = background($self->_log_in(%options))
        if !$self->{login} || $self->{login}->is_ready || $options{answering};
    return $self->{login}->without_cancel;
}

sub disconnect ($self) {
    $_->hang_up for grep { defined } delete @$self{ CONNECTIONS() };
    return;
}

# A read that is given up on keeps its connection: on a stalled server, each new one would be stuck as well.
sub rows ($self, @statement) {
    return Future->fail(Regent::Util::Error->new(unreachable => $self->id . ' is not connected'))
        if !$self->is_connected;
    return $self->_ask($self->{control}, @statement);
}

sub _ask ($self, $connection, @statement) {
    return $connection->query_within(STATEMENT_SECONDS, $self->id . ' did not answer', @statement);
}

# On a full disk, reading the binlog position blocks, and not even KILL ends the session. That must not be the
# session that holds the lock, which would then outlive the manager.
sub rows_that_may_stall ($self, @statement) {
    return $self->{acting} ? $self->rows_beside(reader => @statement) : $self->_extra_rows(reader => @statement);
}

# A read that does not queue behind the control connection, if the connection $name is open and free. It saves a round
# trip, but proves nothing about the lock, so a statement on the control connection must go with it.
sub rows_beside ($self, $name, @statement) {
    my $connection = $self->{$name};
    return $self->rows(@statement) if !$connection || !$connection->is_open || $connection->is_waiting;
    return $self->_ask($connection, @statement)
        ->else(sub ($error, @) { error_kind($error) eq 'unreachable' ? $self->rows(@statement) : Future->fail($error) }
        );
}

async sub change ($self, @statement) {
    fail(unreachable => $self->id . ' is not connected')                 if !$self->is_connected;
    fail(lock        => 'Regent does not hold the lock on ' . $self->id) if !$self->is_locked;
    my $rows  = eval { await $self->rows(@statement) };
    my $error = $@;

    # Changes that are still queued must not run after the operation has moved on.
    $self->drop_connection('control') if !$rows && error_kind($error) eq 'timeout';
    return $rows // die $error;
}

# Another connection by name, opened when first needed.
async sub extra_connection ($self, $name) {
    return $self->{$name} if $self->{$name} && $self->{$name}->is_open;
    my $answering  = $self->is_connected && !$self->is_busy && $self->{control}->idle_for < 0.05;
    my $connection = await Regent::Server::Connection->establish($self->config, answering => $answering);
    return $self->{$name} = $self->{$name} && $self->{$name}->is_open ? $self->{$name} : $connection;
}

sub drop_connection ($self, $name) { return (delete $self->{$name} // return)->hang_up }

sub side_rows ($self, @statement) { return $self->_extra_rows(side => @statement) }

# An idle connection may have been killed, which shows only when it is used.
async sub _extra_rows ($self, $name, @statement) {
    my $rows = eval { await $self->_ask(await($self->extra_connection($name)), @statement) };
    return $rows if $rows;
    die $@       if error_kind($@) ne 'unreachable' || !$self->is_connected;
    return await $self->_ask(await($self->extra_connection($name)), @statement);
}

sub own_ids ($self) {
    return map { $_->id } grep { $_ && $_->is_open } @$self{ CONNECTIONS() };
}

sub control_id ($self) { return $self->is_connected ? $self->{control}->id : 0 }

# $what is CONNECTION or QUERY. The side connection holds no lock, so it first makes sure that Regent still does.
async sub kill_threads ($self, $what, @ids) {
    return if !@ids;
    my $holder = await $self->side_rows('SELECT IS_USED_LOCK(?) AS id', LOCK);
    fail(lock => 'Regent does not hold the lock on ' . $self->id) if ($holder->[0]{id} // -1) != $self->control_id;
    for my $id (@ids) {
        my $error = await failure_of($self->side_rows("KILL $what " . int $id));
        die $error if $error && error_code($error) != NO_SUCH_THREAD;
    }
    return;
}

# Resolves to nothing on success, and otherwise to a description of who holds the lock.
async sub take_lock ($self) {
    return if $self->is_locked;
    my $sql  = 'SELECT IS_USED_LOCK(?) AS holder, IS_USED_LOCK(?) AS own, IS_USED_LOCK(?) AS mha';
    my $used = (await $self->rows($sql, LOCK, $self->token, MHA_MONITOR_LOCK))->[0];

    # After a partition, this very manager's earlier session may still be there.
    my $is_stale = $used->{own} && $used->{own} != $self->control_id;
    await failure_of($self->rows('KILL ' . int $used->{own})) if $is_stale;
    return 'an MHA manager'                                   if $used->{mha} && !$used->{holder};

    await $self->rows('SET SESSION wait_timeout = ' . ceil $self->config->{lock_timeout});
    await $self->rows('SET SESSION TRANSACTION READ WRITE');
    my $taken = await $self->rows(
        'SELECT GET_LOCK(?, ?) AND GET_LOCK(?, 0) AND GET_LOCK(?, 0) AS taken',
        LOCK,         $is_stale ? 1 : 0,
        $self->token, MHA_MONITOR_LOCK
    );
    fail(timeout => 'an earlier session of this manager has not ended on ' . $self->id)
        if $is_stale && !$taken->[0]{taken};
    return 'another Regent manager' if !$taken->[0]{taken};
    $self->{locked} = ++$self->{locks_taken};
    my $side = await $self->extra_connection('side');
    await $side->query('SET SESSION wait_timeout = 2147483');
    return;
}

# MHA takes this lock to act, and so does a purge of relay logs; Regent holds it only during an operation.
async sub take_action_lock ($self, $seconds) {
    return 1 if $self->{acting} && $self->is_locked;
    my $taken = await $self->change('SELECT GET_LOCK(?, ' . int($seconds) . ') AS taken', MHA_FAILOVER_LOCK);
    return $self->{acting} = $taken->[0]{taken};
}

sub release_action_lock ($self) {
    return Future->done if !delete $self->{acting};
    return $self->rows('DO RELEASE_LOCK(?)', MHA_FAILOVER_LOCK);
}

# What other managers are about: whether one holds the lock, is in an operation, or waits with an unfinished one.
async sub rivals ($self) {
    my $sql  = 'SELECT IS_USED_LOCK(?) AS holds, IS_USED_LOCK(?) AS acts, IS_USED_LOCK(?) AS waits';
    my $used = (await $self->rows($sql, LOCK, MHA_FAILOVER_LOCK, UNFINISHED_LOCK))->[0];
    return { map { $_ => $used->{$_} && $used->{$_} != $self->control_id } keys %$used };
}

sub show_unfinished ($self) { return $self->rows('DO GET_LOCK(?, 0)', UNFINISHED_LOCK) }

sub confirm_lock ($self) { return $self->change('DO 1') }

sub keep_alive ($self) {
    return if !$self->is_locked || $self->{control}->idle_for < $self->config->{lock_timeout} / 4;
    return background($self->rows('DO 1')->else_done);
}

async sub _log_in ($self, %options) {
    my $started    = now;
    my $connection = eval { await Regent::Server::Connection->establish($self->config, %options) };
    my $error      = $@;
    my $version    = $connection
        && eval { (await within(2, $connection->query('SELECT VERSION() AS version'), 'no answer'))->[0]{version} };
    if (!$version) {
        $self->failure($connection ? $@ : $error);
        $connection->hang_up if $connection;
        $self->{silent} = now - $started > 1;
        die $self->failure;
    }
    return $connection->hang_up if $self->is_connected;    # an overlapping login was faster
    $self->drop_connection($_) for grep { $_ ne 'pulse' } CONNECTIONS;
    $self->{dialect} = Regent::Server::Dialect->for_version($version);
    @$self{qw(control locked acting silent failure settings)} = ($connection);
    return;
}

1;

package Regent::Act::Lock;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The cluster's lock: a named lock on every reachable server. Two managers cannot both hold a majority.
#
# A lock that was lost may have been another manager's meanwhile, and taking it again does not undo what that one did.
# So an operation has a term: the locks under which it read the servers. While half of those are unbroken, nobody else
# can have acted. Once they are not, no lock is taken again until the operation is over.

use List::Util qw(first none);
use Regent::Decide::Topology 'row_of';
use Regent::Util::Async qw(background delay failure_of settle_all value_within within);
use Regent::Util::Error 'fail';

use Class::Tiny qw(servers is_wanted rival);

# Logs in and, if this manager is one that acts, takes the server's lock.
async sub log_in ($self, $server, %options) {
    await $server->log_in(%options);
    return if !$self->is_wanted || $server->is_locked;
    return if $self->{term} && await failure_of($self->confirm_term);

    # Work that began before a server was removed logs in there again.
    return if none { $_ == $server } $self->servers->@*;
    my $holder = await $server->take_lock;
    $self->rival("$holder holds the lock on " . $server->id) if $holder;
    return;
}

async sub acquire ($self) {
    $self->is_wanted(1);
    $self->rival(undef);
    $self->{keeping} //= background($self->_keep_alive);
    await settle_all(map { within(3, $self->log_in($_), 'no answer') } $self->servers->@*);
    return $self->give_way;
}

# Holding on to some locks could keep the rival from a majority, and then nobody could act.
sub give_way ($self) {
    my $rival = $self->rival // return;
    $self->release(keep_reading => 1);
    return fail(lock => $rival);
}

sub release ($self, %options) {
    $self->is_wanted(0);
    $_->disconnect for grep { $_->is_locked || !$options{keep_reading} } $self->servers->@*;
    return;
}

# A purge of relay logs holds the action lock for a few seconds, which is worth the wait.
async sub begin_action ($self, $snapshot, @servers) {
    fail(lock => $self->rival) if $self->rival;
    $self->{term} = { map { $_->id => row_of($snapshot, $_->id)->{session} } @servers };
    fail(lock => 'the locks were lost after the servers had been read')
        if !@servers || $self->_unbroken < $self->_half_term;
    my @takes = map { value_within(6, $_->take_action_lock(5)) } @servers;
    my @taken = await Future->needs_all(@takes);
    my $busy  = first { defined $taken[$_] && !$taken[$_] } 0 .. $#servers;
    fail(     refused => 'an MHA failover or switch is in progress on '
            . $servers[$busy]->id
            . q{. Let it end, and look at 'regent status'})
        if defined $busy;
    return;
}

sub end_action ($self) {
    delete $self->{term};
    background($_->release_action_lock->else_done) for $self->servers->@*;
    return;
}

sub confirm_term ($self) { return $self->{term} ? $self->confirm($self->_half_term, $self->_unbroken) : Future->done }

sub _half_term ($self) { return int((1 + keys $self->{term}->%*) / 2) }

sub _unbroken ($self) {
    return grep { $_->is_locked && $_->lock_session == ($self->{term}{ $_->id } // 0) } $self->servers->@*;
}

# Resolves as soon as $needed of the servers have confirmed, so one that hangs delays nothing.
sub confirm ($self, $needed, @servers) {
    return Future->done if !$needed;
    my ($held, $enough) = (0, Future->new);
    my @checks = map {
        within(2, $_->confirm_lock, 'no answer')->on_done(sub (@) { $enough->done if ++$held == $needed })
    } @servers;
    my $too_few = background(Future->wait_all(@checks))->without_cancel->then(sub (@) {
        $enough->is_done
            ? Future->done
            : Future->fail(
            Regent::Util::Error->new(lock => "this manager holds $held of the $needed locks that it needs"));
    });
    return Future->wait_any($too_few, $enough->without_cancel);
}

async sub _keep_alive ($self) {
    while ($self->is_wanted) {
        await delay($self->servers->[0]->config->{lock_timeout} / 4);
        $_->keep_alive for $self->servers->@*;
    }
    delete $self->{keeping};
    return;
}

1;

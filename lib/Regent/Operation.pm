package Regent::Operation;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

use List::Util qw(first max);
use Regent::Act::Gate;
use Regent::Decide::Recovery 'recovery';
use Regent::Decide::Topology 'is_up';
use Regent::Operation::Part::Traffic;
use Regent::State::Journal;
use Regent::Util::Async qw(background failure_of now settle_all wall_time within);
use Regent::Util::Error qw(error_kind error_text fail);
use POSIX 'strftime';

use Class::Tiny qw(cluster record),
    {
    gate    => sub ($self) { Regent::Act::Gate->new(cluster => $self->cluster, record => $self->record) },
    traffic => sub ($self) { Regent::Operation::Part::Traffic->new(operation => $self) },
    };

# What a step that takes long is waiting for, unless it says so itself.
my %WAITS_FOR = (
    take_over  => 'the servers, to finish or undo it',
    prepare    => 'sessions on the primary to end, and the replicas to catch up',
    fence      => 'the hooks, and the old primary to close',
    hold       => 'transactions to end',
    withdraw   => 'the hooks',
    collect    => 'the logs to be copied',
    power_off  => q{shutdown_script, or the end of the guard's lease},
    catch_up   => 'the new primary to apply what it lacks',
    promote    => 'semi-sync replicas',
    open       => 'the server to open, and the hooks',
    repoint    => 'the other replicas',
    demote     => 'the server to become read-only',
    attach     => 'the server to replicate',
    check_rows => 'the server to catch up',
    copy       => 'the copy',
);

my %EXIT = (done => 0, refused => 1, undone => 1, attention => 10, failed => 20, interrupted => 20);

sub create ($class, $cluster, %record) {
    return $class->new(cluster => $cluster, record => new_record($class->kind, %record));
}

sub new_record ($kind, %record) {
    my $started = wall_time;
    my $id      = strftime('%Y%m%d-%H%M%S', gmtime $started) . sprintf '.%03d', 1000 * ($started - int $started);
    my $record  = { %record, kind => $kind, id => $id, started => $started, timeline => [], notes => [] };
    Regent::State::Journal::enter(Regent::State::Journal::declared($record), 'preparing');
    return $record;
}

sub exit_code_of ($outcome) { return $EXIT{$outcome} }

sub BUILD ($self, $) { return $self->record->{step} && Regent::State::Journal::reopened($self->record) }

sub log    ($self)      { return $self->cluster->log }
sub memory ($self)      { return $self->cluster->memory }
sub server ($self, $id) { return $self->cluster->server($id) }
sub policy ($self)      { return $self->cluster->policy }

sub enter       ($self, $phase) { return Regent::State::Journal::enter($self->record, $phase) }
sub has_reached ($self, $phase) { return Regent::State::Journal::has_reached($self->record, $phase) }

# Only for a winner that is known never to have been opened.
sub leave_promoting ($self) {
    my $record = $self->record;
    $self->cluster->learning->forget_promotion($record) if ($self->memory->data->{primary} // '') eq $record->{winner};
    delete @$record{qw(position gtids)}                 if $self->kind eq 'failover';
    return $self->enter('closing');
}

sub can_be_undone ($self) { return !$self->has_reached('promoting') }

# While such an operation runs, the primary is not watched.
sub moves_primary ($self) { return 1 }

sub run ($self) { return $self->_carry_out(($self->steps)[0]) }

# For a record found in the journal. Regent::Decide::Recovery says what becomes of it.
async sub resume ($self) {
    $self->{journalled} = 1;
    $self->{began}      = now - (wall_time - $self->record->{started});
    $self->log->warning('found an unfinished ' . $self->kind . ' at step ' . $self->record->{step});
    return await $self->_carry_out('take_over');
}

# Asks the operation to stop at the next point where it can still be undone.
sub cancel ($self, $why) {
    $self->abort->fail(Regent::Util::Error->new(cancelled => $why)) if !$self->abort->is_ready;
    return;
}

# As `cancel`, but for good. One that has yet to be taken over from its journal needs the locks first.
sub give_up ($self, $why) {
    $self->record->{final} = 1 if $self->kind eq 'rejoin';
    return $self->{given_up} = $why if $self->record->{step} && ($self->{current} // 'take_over') eq 'take_over';
    return $self->cancel($why);
}

sub abort ($self) { return $self->{abort} //= Future->new }

sub check_cancelled ($self) {
    die $self->abort->failure if $self->abort->is_ready && $self->can_be_undone;
    return;
}

sub checker ($self) {
    return sub () { $self->check_cancelled };
}

# For work that may take long: `status` and an alert say what it is.
sub waiting_for ($self, $what, $work) {
    $self->tell_wait($what);
    return $self->bounded(($self->cluster->servers)[0]->config->{catch_up_timeout}, $work, "no end to $what");
}

# Where a running operation stands.
sub standing ($self) {
    my $step = $self->{current} // 'lock';
    return {
        $self->record->%{qw(id kind)},
        step          => $step,
        seconds       => int(now - ($self->{step_began} // now)),
        waits_for     => $self->{waits_for} // $WAITS_FOR{$step} // 'the servers to answer',
        can_be_undone => $self->can_be_undone ? 1 : 0,
    };
}

# For `status` and an alert, until the step ends.
sub tell_wait ($self, $what) { return $self->{waits_for} = $what }

# Waits for work until a deadline, or until the operation is cancelled.
sub bounded ($self, $seconds, $work, $what) {
    my $timed = within($seconds, $work, $what);
    return $timed->is_ready
        || !$self->can_be_undone ? $timed : Future->wait_any($timed->without_cancel, $self->abort->without_cancel);
}

# Something that an operator should look at. It turns exit code 0 into 10.
sub note ($self, $text) {
    return if grep { $_ eq $text } $self->record->{notes}->@*;
    push $self->record->{notes}->@*, $text;
    return $self->log->warning($text);
}

sub save ($self) {
    $self->{journalled} = 1;
    return $self->cluster->store->put(journal => $self->record);
}

# $snapshot is the one on which the operation rests. The promotion number rises past any that a helper has seen,
# which makes them reject whoever acted before.
async sub take_locks ($self, $snapshot, @ids) {
    my $cluster = $self->cluster;
    await $cluster->lock->begin_action($snapshot, map { $self->server($_) } @ids);
    my $number = $self->record->{number} = 1 + max $cluster->number, $self->record->{number} // 0;
    $self->memory->set(number => $number);
    background($self->gate->claim($number));
    return;
}

# For an operation that takes no action lock, and changes only what this manager knows: nobody else is in charge.
async sub confirm_charge ($self) {
    my $lock = $self->cluster->lock;
    fail(lock => $lock->rival) if $lock->rival;
    return await $lock->confirm(1, $self->cluster->servers);
}

async sub step_take_over ($self) {
    my $record = $self->record;
    await $self->gate->claim(0);
    my $snapshot = await $self->_thorough_snapshot;
    my $recovery = recovery($record, $snapshot);
    fail(mismatch => "the servers do not match the unfinished $record->{kind} $record->{id}: $recovery->{why}."
            . q{ Nothing was changed, and Regent is paused: look at 'regent status', then run 'regent resume'})
        if $recovery->{action} eq 'stop';
    $recovery = { action => 'undo', why => $self->{given_up} }
        if $self->{given_up} && $recovery->{action} eq 'go_on' && $self->can_be_undone;
    if ($recovery->{action} eq 'drop') {
        $self->cluster->learning->forget_promotion($record);
        fail(superseded => $recovery->{why});
    }

    $self->leave_promoting if $recovery->{action} eq 'undo' && $record->{winner} && !$self->can_be_undone;
    await $self->take_over($snapshot, $recovery);
    fail(cancelled => $recovery->{why}) if $recovery->{action} eq 'undo';
    $self->cancel($self->{given_up})    if $self->{given_up};
    return @$recovery{qw(why step)};
}

# A snapshot does not wait for a server that was silent last time, and a suspension makes any seem so.
async sub _thorough_snapshot ($self) {
    my $cluster  = $self->cluster;
    my $snapshot = await $cluster->snapshot(patience => 3);
    my @missing  = map { $self->server($_->{id}) } grep { !is_up($_) } $snapshot->{servers}->@*;
    my @probes   = await Future->needs_all(map { $_->probe(1) } @missing);
    my @alive    = @missing[grep { $probes[$_]{answer} eq 'alive' } 0 .. $#missing] or return $snapshot;
    await settle_all(map { within(3, $cluster->lock->log_in($_, answering => 1), 'no answer') } @alive);
    return await $cluster->snapshot(patience => 3);
}

# Subclasses get ready here for what the recovery has decided.
sub take_over ($self, $snapshot, $recovery) { return Future->done }

sub refuse_if ($self, $refusals) {
    return if !@$refusals;
    $self->record->{refusals} = $refusals;
    return fail(refused => join '; also, ', map { $_->{text} } @$refusals);
}

# A step returns a line for the timeline, and may name the step that comes next.
async sub run_step ($self, $name) {
    my $record = $self->record;
    $record->{step} = $name if $name ne 'take_over';
    @$self{qw(current step_began waits_for)} = ($name, now);
    $self->check_cancelled;
    my ($started, $method) = (now, "step_$name");
    my ($text,    $next)   = await $self->$method;
    if (defined $text) {
        my $entry = {
            step    => $name,
            at      => _rounded($started - $self->{began}),
            seconds => _rounded(now - $started),
            text    => $text
        };
        push $record->{timeline}->@*, $entry;
        $self->log->info(sprintf '%-9s %7.1f ms  %s', $name, 1000 * $entry->{seconds}, $text);
    }
    my @steps = $self->steps;
    return $next // $steps[1 + first { $steps[$_] eq $name } 0 .. $#steps];
}

sub elapsed ($self) { return _rounded(now - $self->{began}) }

# Subclasses may name a step to go on from after a failure.
sub recover ($self, $error) { return Future->fail($error) }

async sub _carry_out ($self, $step) {
    $self->{began} //= now;
    my $error  = await failure_of($self->_run_steps($step));
    my $record = $self->record;
    $record->{error}   = error_text($error) if $error;
    $record->{outcome} = $error ? await $self->_outcome_of($error) : _outcome_at_end($record);
    $record->{exit}    = $EXIT{ $record->{outcome} };
    $record->{seconds} = $self->elapsed;
    $self->cluster->lock->end_action;
    await $self->_close if $record->{outcome} ne 'interrupted';
    return $record;
}

async sub _run_steps ($self, $step) {
    while ($step) {
        $step = await $self->run_step($step)->else(sub ($error, @) { $self->recover($error) });
    }
    return;
}

sub _outcome_at_end ($record) {
    return 'failed' if $record->{winner_lost};
    return $record->{notes}->@* ? 'attention' : 'done';
}

# A manager without the lock may not undo anything either: the journal stays for whoever holds it next.
async sub _outcome_of ($self, $error) {
    return 'refused'     if !$self->{journalled};
    return 'interrupted' if error_kind($error) eq 'lock';
    return 'undone'      if error_kind($error) eq 'superseded';
    if (error_kind($error) eq 'mismatch') {
        $self->record->{mismatch} = 1;
        $self->memory->set(paused => { reason => 'an unfinished ' . $self->kind . ' did not match the servers' });
        return 'failed';
    }
    $self->log->error(error_text($error));
    return 'interrupted' if await failure_of($self->cluster->lock->confirm_term);
    my $outcome = eval { await $self->undo($error) };
    return $outcome      if $outcome;
    return 'interrupted' if error_kind($@) eq 'lock';
    $self->note('undoing it failed too: ' . error_text($@));
    return 'failed';
}

# History and state are written before the journal goes, so a crash in between only repeats this.
async sub _close ($self) {
    my ($store, $record) = ($self->cluster->store, $self->record);
    await $self->conclude;
    return if !$self->{journalled};
    my $error = await failure_of($store->put("history-$record->{id}", $record)->then(sub (@) { $self->memory->save })
            ->then(sub (@) { $store->remove('journal') }));
    $self->log->error(error_text($error)) if $error;
    return;
}

sub conclude ($self) { return Future->done }

sub _rounded ($seconds) { return 0 + sprintf '%.4f', $seconds }

1;

__END__

=head1 NAME

Regent::Operation - a list of named, repeatable steps that finishes or undoes itself

=head1 DESCRIPTION

A subclass gives C<kind>, C<steps>, a method C<step_NAME> for each, and C<undo>. Whatever a step needs in order to be
repeated or undone is in C<record> (see L<Regent::State::Journal>), and is saved before the change that makes it
necessary. The finished record is the history entry.

C<run> and C<resume> never fail: they resolve to the record, whose C<outcome> is one of

    done         0   attention    10   (done, with notes)
    refused      1   failed       20
    undone       1   interrupted  20   (the lock was lost; the journal remains)

=cut

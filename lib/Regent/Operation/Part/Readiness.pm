package Regent::Operation::Part::Readiness;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Waits, while writes still flow, until nothing would hold a switch up.

use parent 'Regent::Operation::Part';

use Regent::Decide::Switch qw(blocker_text blockers);
use Regent::Position::File qw(position_text reaches);
use Regent::Util::Async    qw(delay now poll);
use Regent::Util::Error 'fail';

use constant { WAIT_SECONDS => 10, BLOCKER_AGE => 1 };

async sub sessions_in_the_way ($self) {
    return blockers(await($self->old->activity), $self->record->{blocker_age} // BLOCKER_AGE);
}

async sub await_readiness ($self) {
    my $deadline = now + ($self->record->{wait} // WAIT_SECONDS);
    my $told     = '';
    while (my @obstacles = await $self->_obstacles) {
        my $text = join '; also, ', @obstacles;
        fail(refused => "the switch would be held up by: $text. Wait, or use --kill-blockers to end sessions")
            if now >= $deadline;
        my $without_numbers = $text =~ tr/0-9//dr;
        $self->log->info("waiting for: $text") if $told ne $without_numbers;
        $told = $without_numbers;
        await $self->operation->bounded(1, delay(0.1), 'waiting');
    }
    return;
}

async sub _obstacles ($self) {
    my @blockers = $self->policy->{waits_for_blockers} ? await $self->sessions_in_the_way : ();
    return await $self->_lag if !@blockers;

    my @doomed = $self->record->{kill_blockers} ? grep { $_->{id} } @blockers : ();
    $self->log->warning('ending ' . blocker_text($_)) for @doomed;
    await $self->old->kill_threads(CONNECTION => map { $_->{id} } @doomed) if @doomed;
    return map { blocker_text($_) } @blockers;
}

# The candidate is close enough if it applies, in a fraction of switch_timeout, all that the primary has now.
async sub _lag ($self) {
    my $winner  = $self->record->{winner};
    my $goal    = (await $self->old->progress)->{binlog};
    my $replica = $self->operation->replicas->get($winner);
    my $channel;
    my $is_level = async sub {
        $channel = await $replica->channel;
        return 1 if reaches($channel->{executed}, $goal);
        return reaches($channel->{received}, $goal) && await $replica->server->applier_is_idle($channel);
    };
    my $levelling = poll($self->old->config->{switch_timeout} / 4, $is_level);
    return if await $self->operation->bounded(30, $levelling, "$winner did not answer");
    return "lag: $winner has applied up to " . position_text($channel->{executed}) . ' of ' . position_text($goal);
}

1;

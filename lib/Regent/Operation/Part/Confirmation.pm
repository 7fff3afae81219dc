package Regent::Operation::Part::Confirmation;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Makes sure that the old primary of a failover has written nothing more. A supervisor or a person may have started
# it meanwhile, and clients may have written to it. Each check resolves as a step does.

use parent 'Regent::Operation::Part';

use List::Util 'any';
use Regent::Decide::Recovery 'is_unopened';
use Regent::Decide::Topology qw(row_of source_of);
use Regent::Util::Async 'now';
use Regent::Util::Error 'fail';

# `is_old_attached`: someone has made it a replica of the winner.
use Class::Tiny qw(is_old_attached), { probed_at => 0, confirmed_at => 0 };

use constant { MOST_RETURNS => 5, FRESH_SECONDS => 0.5 };

sub _fence ($self) { return $self->operation->fence }

# After a long step, or after this process was suspended.
sub is_stale ($self) { return now - $self->confirmed_at > FRESH_SECONDS }

async sub before_promotion ($self) {
    my ($record, $fence) = ($self->record, $self->_fence);
    if ($fence->needs_no_probe(now - $self->probed_at)) {
        $self->confirmed_at(now);
        return;
    }
    my $comeback = $self->_is_old_back;
    my $gained   = await $self->operation->catch_up->collect_more;
    my $is_back  = await $comeback;
    await $self->_compare_with_demoted if $fence->holds('demoted') && !$gained && !$is_back;
    $self->confirmed_at(now);
    return "$record->{primary} has written nothing more" if !$is_back && !$gained;

    await $self->_note_return($is_back || $record->{host}{answers});
    return ("$record->{primary} " . ($is_back ? 'is back' : 'has written more'), 'fence');
}

# From here on an old primary that has returned is closed, and not reopened.
async sub before_opening ($self) {
    return if !$self->is_stale || $self->is_old_attached;
    my ($record, $fence) = ($self->record, $self->_fence);
    my $snapshot    = await $self->gate->look;
    my $is_unopened = is_unopened($record, $snapshot);
    my $was_final   = $self->_was_read_to_end;
    $record->{semisync}{proves_nothing_lost} = 0
        if $is_unopened && !$self->cluster->watch->is_valid($record->@{qw(watched primary)});

    await $self->_close_again if await $self->_is_old_back;
    my $gained = $was_final && await $self->operation->rescue->count_later;
    my $place =
        !$gained && $fence->holds('demoted') && !$record->{semisync}{proves_nothing_lost} && await $self->_later_place;
    $self->confirmed_at(now);
    return if !$gained && !$place;

    return await $self->_go_back($snapshot) if $is_unopened && $self->_can_go_back($snapshot);
    $self->_stop_for_operator($gained) if $is_unopened && $gained && !$record->{accept_loss};
    push $record->{missing}->@*,
        $gained ? "$gained transactions that $record->{primary} wrote later" : $self->_uncollected($place);
    return;
}

sub _was_read_to_end ($self) {
    my $record = $self->record;
    return 0
        if !$record->{host}{binlog}
        || !($record->{tail} // {})->{complete}
        || grep { $_ } @$record{qw(peer starved forgoes_feed)};
    return any { $_->{stops_binlog} } $record->{fences}->@*;
}

async sub _is_old_back ($self) {
    my ($old, $examination) = ($self->old, $self->operation->examination);
    return await $examination->answers if !$self->_fence->holds('demoted') || !$old->is_connected;
    return await $old->is_writable->else(sub (@) { $examination->answers });
}

async sub _note_return ($self, $answers) {
    my ($record, $operation) = ($self->record, $self->operation);
    fail(refused => "$record->{primary} keeps coming back. Stop it for good, and run 'regent failover'")
        if ++$record->{returns} > MOST_RETURNS;
    return $record->{host} = await $operation->examination->host_facts($operation->snapshot, answers => $answers);
}

async sub _close_again ($self) {
    my ($record, $operation) = ($self->record, $self->operation);
    $record->{host} = await $operation->examination->host_facts($operation->snapshot, answers => 1);
    await $self->_fence->close_primary;
    return $self->_fence->is_proved
        || fail(refused => "$record->{primary} is back, and could not be fenced. Stop it, and run 'regent failover'");
}

# Not once the winner has been given ackers, or has lost its channel.
sub _can_go_back ($self, $snapshot) {
    my $record = $self->record;
    return 0
        if $self->operation->ackers->are_wanted || ($self->cluster->memory->data->{primary} // '') eq $record->{winner};
    return source_of(row_of($snapshot, $record->{winner})) eq $record->{primary};
}

async sub _go_back ($self, $snapshot) {
    my $operation = $self->operation;
    $operation->leave_promoting;
    $operation->snapshot($snapshot);
    await $self->_note_return($self->_fence->holds('demoted') ? 1 : 0);
    return ($self->record->{primary} . ' has written more', 'freeze');
}

sub _stop_for_operator ($self, $gained) {
    my ($old, $winner) = $self->record->@{qw(primary winner)};
    $self->operation->promotion->adopt_winner;
    return fail(mismatch => "$old has come back meanwhile and written $gained transactions, which $winner lacks."
            . " Regent is paused. To keep them, open $old and attach the replicas to it; then, or to open $winner"
            . q{ without them, run 'regent resume'});
}

# A primary that answers, and has transactions that could not be collected, is better reopened than replaced.
async sub _compare_with_demoted ($self) {
    my $record = $self->record;
    my $text   = $self->_uncollected((await $self->_later_place) // return);
    fail(refused => "$text. 'regent reopen' keeps them, and 'regent failover --accept-loss' does without")
        if !$record->{accept_loss} && $record->{diagnosis}{name} ne 'rewound';
    return push $record->{missing}->@*, $text;
}

async sub _later_place ($self) {
    my $record = $self->record;
    return                    if $record->{host}{replaced};
    return 'an unknown place' if !$record->{end};
    return (await $self->old->transactions_after($record->{end}))->[0];
}

sub _uncollected ($self, $place) {
    return $self->record->{primary} . " is back, with transactions from $place on that could not be collected";
}

1;

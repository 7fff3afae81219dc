package Regent::Service::Reminders;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Alerts on what has been going on for too long: an operation, a pause, a drain, or a roll that has stopped.

use Exporter 'import';
use Regent::Config::Time 'time_text';
use Regent::Operation::Report 'standing_text';
use Regent::Service::Storage 'journal_blockers';
use Regent::Util::Async 'wall_time';

our @EXPORT_OK = qw(remind);

use constant WAIT_SECONDS => 5;

# These are expected to be long, and show their progress.
my %IS_LONG = map { $_ => 1 } 'reseed copy', 'undrain catch_up';

async sub remind ($manager) {
    my $cluster = $manager->cluster;
    $cluster->alert(waiting_operation => _waiting($manager->operation));
    return if !$cluster->lock->is_wanted;

    my ($memory, $roll) = ($cluster->memory, $cluster->memory->data->{roll});
    $cluster->alert(paused => $memory->is_paused && _forgotten_pause($cluster, $memory->data->{paused}));
    $cluster->alerts->set_all(drained => map { _forgotten_drain($cluster, $_->id) } $cluster->servers);
    $cluster->alert(roll => $roll
            && !$manager->roll
            && "the roll $roll->{id} has stopped. 'regent roll' goes on with it");

    my ($stuck) = $manager->has_journal && !$manager->operation ? await journal_blockers($cluster->store) : ();
    return $cluster->alert(unfinished => $stuck && $stuck->{text});
}

sub _waiting ($operation) {
    my $standing = $operation && $operation->standing;
    my $is_stuck = $standing  && $standing->{seconds} >= WAIT_SECONDS && !$IS_LONG{"@$standing{qw(kind step)}"};
    return $is_stuck ? standing_text($standing) : undef;
}

# One that has no `since` is Regent's own, or an earlier release's.
sub _is_forgotten ($cluster, $hold) {
    return $hold && !$hold->{until} && wall_time > ($hold->{since} // 0) + $cluster->config->get('remind_after');
}

sub _forgotten_pause ($cluster, $pause) {
    return '' if !_is_forgotten($cluster, $pause);
    return 'Regent is still paused' . _origin($pause) . q{, and fails nothing over. 'regent resume' ends that};
}

sub _forgotten_drain ($cluster, $id) {
    my $drain = $cluster->memory->drain_of($id);
    return if !_is_forgotten($cluster, $drain);
    return ("drained $id" => "$id is still drained" . _origin($drain) . ". 'regent undrain $id' ends that");
}

sub _origin ($hold) {
    my @facts = grep { defined } $hold->{by}, $hold->{since} && time_text($hold->{since}), $hold->{reason};
    return @facts ? ' (' . join(', ', @facts) . ')' : '';
}

1;

package Regent::Operation::Part::Owed;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A semi-sync count that is lowered for lack of ackers is on record as owed, until there are enough again.

use Exporter 'import';

our @EXPORT_OK = qw(note_lowering owe_semisync restore_semisync);

# Gives the lowered settings. The memory must be saved before they take effect, so that no proof rests on the old count.
sub owe_semisync ($cluster, $id, $wanted, $lacking) {
    my ($memory, $acks) = ($cluster->memory, $wanted->{acks} - $lacking);
    $memory->set(owed => $memory->data->{owed} // $wanted);
    return note_lowering($cluster, $id, $acks ? { %$wanted, acks => $acks } : { %$wanted, enabled => 0, active => 0 });
}

sub note_lowering ($cluster, $id, $lowered) {
    my $before = $cluster->memory->server($id);
    $cluster->memory->set_server($id, { %$before, semisync => { $before->{semisync}->%*, %$lowered } }) if $before;
    $cluster->watch->lapse;
    return $lowered;
}

# Resolves to true if nothing is owed any more.
async sub restore_semisync ($cluster, $id, $ackers) {
    my $owed = $cluster->memory->data->{owed} // return 1;
    return 0 if $ackers < $owed->{acks};
    await $cluster->server($id)->set_semisync($owed);
    $cluster->memory->set(owed => undef);
    $cluster->log->info("$id waits for $owed->{acks} of its replicas again");
    return 1;
}

1;

package Regent::Operation::Report;

use v5.26;
use warnings;
use experimental 'signatures';

# An operation's record, and a plan, as text.

use Exporter 'import';
use List::Util qw(max uniq);
use Regent::Decide::Switch 'blocker_text';
use Regent::Util::Log;
use Regent::Util::Printable qw(counted printable);

our @EXPORT_OK = qw(report_subject report_lines summary_lines plan_lines warning_lines standing_text table with_entry);

my %OUTCOME = (
    done        => 'done',
    attention   => 'done, but needs attention',
    refused     => 'refused',
    undone      => 'undone',
    failed      => 'FAILED',
    interrupted => 'INTERRUPTED',
);

sub report_subject ($name, $record) {
    my $what =
          $record->{server} ? "of $record->{server}"
        : $record->{opened} ? "from $record->{primary} to $record->{winner}"
        :                     'of ' . ($record->{primary} // 'the primary');
    return printable("$name: roll: $OUTCOME{$record->{outcome}}") if $record->{kind} eq 'roll';
    return printable("$name: $record->{kind} $what: $OUTCOME{$record->{outcome}}");
}

sub report_lines ($record) {
    my $diagnosis = $record->{diagnosis};
    return map { printable($_) } (
        _field(Operation => "$record->{id}, started " . Regent::Util::Log::timestamp($record->{started})),
        $diagnosis        ? _field(Diagnosis => "$diagnosis->{name}: $diagnosis->{reason}") : (),
        $record->{winner} ? _election($record)                                              : (),
        'Timeline:',
        map({ sprintf '  %8.3f s  %-9s %7.1f ms  %s', @$_{qw(at step)}, 1000 * $_->{seconds}, $_->{text} }
            $record->{timeline}->@*),
        summary_lines($record),
    );
}

sub summary_lines ($record) {
    my @rescued = grep { $_->{transactions} } ($record->{extracts} // [])->@*;
    return (
        $record->{fences}
            && $record->{winner} ? _field(Fence => join('; ', map { $_->{text} } $record->{fences}->@*) || 'unfenced')
        : (),
        map({ _field(Rescued => counted($_->{transactions}, 'transaction') . " from $_->{source}, kept in $_->{path}") }
            @rescued),
        $record->{rewound} ? _field(
            Kept => counted($record->{rewound}{transactions}, 'transaction')
                . ", in $record->{rewound}{kept}; see $record->{rewound}{listing}"
        ) : (),
        $record->{verdict} ? _field(Verdict => "$record->{verdict}{name}: $record->{verdict}{reason}") : (),
        ($record->{verdict} // {})->{size} ? _field(Lost => $record->{verdict}{size})                  : (),
        defined $record->{blocked_for}
        ? _field(Outage => sprintf 'writes were blocked for %.3f s', $record->{blocked_for})
        : (),
        $record->{opened} || $record->{on_word} || !$record->{error} ? warning_lines($record) : (),
        map({ _field(Attention => $_) } $record->{notes}->@*),
        $record->{error} ? _field(Cause => $record->{error}) : (),
        $record->{error}
            && $record->{refusals} ? _field(Runbook => join ', ', uniq map { $_->{code} } $record->{refusals}->@*) : (),
    );
}

sub plan_lines ($plan) {
    my $diagnosis = $plan->{diagnosis};
    return (
        $plan->{primary}
        ? _field(Primary => $plan->{primary} . ($diagnosis ? ", $diagnosis->{name}: $diagnosis->{reason}" : ''))
        : (),
        $plan->{role} ? _field(Rejoin => "$plan->{server}, a $plan->{role}") : (),
        map({ _field(Plan => $_) } ($plan->{actions} // [])->@*),
        $plan->{winner} ? _election($plan)                                                             : (),
        $plan->{fences} ? _field(Fences => join(', ', map { tr/_/ /r } $plan->{fences}->@*) || 'none') : (),
        map({ _field(Blocker => blocker_text($_)) } ($plan->{blockers} // [])->@*),
        warning_lines($plan),
        map({ _field(Refused => with_entry($_)) } $plan->{refusals}->@*),
    );
}

# A refusal's code is its entry in docs/runbook.md.
sub with_entry ($refusal) { return "$refusal->{text} (runbook: $refusal->{code})" }

sub warning_lines ($plan) {
    return map { _field(Warning => "$_->{text}. $_->{remedy}") } ($plan->{warnings} // [])->@*;
}

# $standing comes from Regent::Operation::standing.
sub standing_text ($standing) {
    return "the $standing->{kind} $standing->{id}, at step $standing->{step}, waits for $standing->{waits_for}. "
        . ($standing->{can_be_undone} ? q{'regent abort' stops it} : 'It can no longer be undone, and ends by itself');
}

sub table (@rows) {
    my @widths = map {
        my $column = $_;
        max map { length $_->[$column] } @rows
    } 0 .. $rows[0]->$#*;
    return map {
        my $row = $_;
        join('  ', map { sprintf '%-*s', $widths[$_], $row->[$_] } 0 .. $#widths) =~ s/\s+\z//r
    } @rows;
}

sub _election ($plan) {
    my $why = $plan->{passed_over};
    return _field(Promote => "$plan->{winner}: $plan->{reason}"),
        map { _field('Not' => "$_: $why->{$_}") } sort keys %$why;
}

sub _field ($label, $text) { return sprintf '%-10s %s', "$label:", $text }

1;

#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# Every alert, refusal and exit code has its entry in the runbook, and every link of the manual leads somewhere.

use List::Util 'uniq';
use Path::Tiny 'path';
use Test::More;
use Regent::Config::Alerts 'alert_kinds';
use Regent::Operation;

# These come with their remedy, as findings of `check` or as warnings in a plan, and name no entry.
my $GIVES_FINDINGS = qr{/(?:Command/Check|Decide/Findings|Decide/Silences|Decide/Versions)\b};
my %IS_WARNING =
    map { $_ => 1 }
    qw(few_ackers flawed_rewind may_be_acknowledged not_detached primary_is_donor rows_differ unwatched);

# Those whose names are put together, or come from a state.
my @COMPOSED =
    qw(misconfigured nothing too_many proxy_down proxy_failing proxy_wrong unreadable_journal unreadable_state);

sub codes_in ($file) {
    my $source = $file->slurp;
    return $source =~ /\bcode\s+=>\s+'(\w+)'/g, $source =~ /\b_(?:refusal|hazard|why)\(\s*(\w+)\s+=>/g,
        $file->basename eq 'Switch.pm' && $file->parent->basename eq 'Decide' ? $source =~ /\[\s*(\w+)\s+=>/g : ();
}

my @sources;
path('lib/Regent')
    ->visit(sub ($file, $) { push @sources, $file if $file =~ /\.pm\z/ && $file !~ $GIVES_FINDINGS }, { recurse => 1 });
my @exits   = (2, map { Regent::Operation::exit_code_of($_) } qw(done refused attention failed));
my @wanted  = uniq sort(alert_kinds(), @COMPOSED, @exits, grep { !$IS_WARNING{$_} } map { codes_in($_) } @sources);
my @entries = sort map { /`(\w+)`/g } path('docs/runbook.md')->slurp =~ /^\| (`.*?`) \|/mg;
is "@entries", "@wanted", 'the runbook has one entry for each, and no other';

sub anchors_of ($page) {
    return map { lc(s/[^\w -]//gr) =~ tr/ /-/r } $page->slurp =~ /^#+ (.*)/mg;
}

for my $page (path('README.md'), sort(path('docs')->children(qr/\.md\z/))) {
    my @broken = grep {
        my ($name, $anchor) = split /#/;
        my $target = length $name ? $page->sibling($name) : $page;
        !$target->exists || $anchor && !grep { $_ eq $anchor } anchors_of($target);
    } $page->slurp =~ /\]\(([^):]+)\)/g;
    is "@broken", '', "the links of $page";
}

done_testing;

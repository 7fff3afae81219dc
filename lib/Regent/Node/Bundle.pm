package Regent::Node::Bundle;

use v5.26;
use warnings;
use experimental 'signatures';

# The node helper as one Perl program, for a host on which nothing is installed.

use File::Basename 'dirname';
use File::Spec;
use Regent::Node::System 'slurp';

my $LIBRARY = File::Spec->rel2abs(dirname(__FILE__) . '/../..');

# Reads the program's length, then the program, and leaves the rest of the input to it.
use constant LOADER => 'binmode STDIN; read STDIN, $p, scalar <STDIN>; eval $p; die $@ if $@';

sub library () { return $LIBRARY }

sub program () {
    state $program = do {
        my (%source, @wanted);
        @wanted = ('Regent/Node/Helper.pm');
        while (my $file = shift @wanted) {
            next if $source{$file};
            $source{$file} = slurp("$LIBRARY/$file") // die "cannot read $LIBRARY/$file: $!\n";
            push @wanted, map { s{::}{/}gr . '.pm' } $source{$file} =~ /^use (Regent::[\w:]+)/mg;
        }
        my $files = join ',', map { "'$_' => '" . $source{$_} =~ s/([\\'])/\\$1/gr . q{'} } sort keys %source;
        <<"PERL";
\$0 = 'regent-helper';
undef \$p;
my %source = ($files);
unshift \@INC, sub { my \$text = delete \$source{\$_[1]} // return; open my \$file, '<', \\\$text; \$file };
require Regent::Node::Helper;
Regent::Node::Helper->serve;
PERL
    };
    return $program;
}

1;
